"""Users' tables: the reader, the layouts of columns, and rows as pairs."""

"""Arrays and frames to figures. Nothing here knows a result."""

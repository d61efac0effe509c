"""Forward passes with interventions."""

"""From a table with a row for each moment to steps. Its modules load pandas."""

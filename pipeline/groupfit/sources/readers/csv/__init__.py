"""The reader for CSV as people save it, with titles, notes and totals around the table."""

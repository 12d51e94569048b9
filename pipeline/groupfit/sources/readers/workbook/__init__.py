"""The reader for workbooks. A sheet is converted to CSV in memory, so that all the rules for CSV apply to it."""

"""Input sources: file discovery (discovery/), a reader per file format (readers/), and type inference (schema/)."""

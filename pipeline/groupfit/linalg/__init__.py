"""Linear algebra on batches of small problems: array helpers, double-double arithmetic, factors, QR and the solver."""

"""The stages of a run: plan, aggregate, merge, estimate and publish. Start at runner.py."""

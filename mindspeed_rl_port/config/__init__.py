"""The schema, loading and compatibility rules of a run's config. Imports no torch."""

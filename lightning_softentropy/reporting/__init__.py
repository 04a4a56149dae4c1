"""Pictures, dashboards and statistics."""

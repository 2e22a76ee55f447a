"""Drawing: labels over photos, and charts."""

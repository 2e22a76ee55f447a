"""Every writer of results, tables, pictures and the report. No torch."""

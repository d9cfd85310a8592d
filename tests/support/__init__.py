"""Helpers, models and scripts that several test files share. No test lives here."""

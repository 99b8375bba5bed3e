"""Findings, plans and job views as text, JSON and files."""

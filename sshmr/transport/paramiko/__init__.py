"""Logins through paramiko."""

"""Logins through Fabric and paramiko."""

"""What a table's columns and types depend on, beyond the forms that its values have."""

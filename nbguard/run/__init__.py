"""What one guard's observers and actions share."""

"""What every diagnosis shares. All of it is pure: time arrives as numbers in the evidence."""

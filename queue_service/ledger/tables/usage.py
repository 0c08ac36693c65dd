"""What each tenant has used."""

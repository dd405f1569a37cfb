"""What every op is made of: its declaration, attributes and stages."""

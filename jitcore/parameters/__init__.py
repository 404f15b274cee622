"""What modules and optimizers share: finding parameters, replacing them, and storing them."""

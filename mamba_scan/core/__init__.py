"""What an operator is, and all that serves every operator: each written once."""

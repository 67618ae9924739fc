"""Record datasets in any format, and the folders that show them."""

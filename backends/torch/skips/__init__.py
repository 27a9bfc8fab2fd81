"""Skip sums, graphs and concatenations in torch."""

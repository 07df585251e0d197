"""Matrix products that pick their own kernel: with quantised weights, and with experts'."""

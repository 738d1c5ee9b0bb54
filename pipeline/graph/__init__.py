"""CSR adjacencies, random numbers, walks and partitioning."""

"""Submit pathgcn commands to Ray and Kubernetes clusters."""

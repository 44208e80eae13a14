"""What both ends need to reach each other: addresses, credentials, and gRPC's options."""

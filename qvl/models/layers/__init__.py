"""What transformer blocks are built from."""

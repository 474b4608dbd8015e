"""What `check`, `bench`, `simulate` and `make-draft` compute."""

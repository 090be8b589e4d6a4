"""A table of Debian's programs, each run natively and under Ratel. `programs.txt` is the table."""

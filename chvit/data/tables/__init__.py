"""What a manifest says: its rows, their files, and tables written for users."""

"""``Recipe`` in other libraries' trainers. Each of these modules imports its own library."""

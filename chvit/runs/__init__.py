"""A run's folder, its schedules and its report."""

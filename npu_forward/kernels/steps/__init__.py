"""The compiled host steps that run between launches, which every backend shares."""

"""A pass as a list of compiled steps, the compiler that makes them, and the threads that walk them."""

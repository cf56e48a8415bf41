"""The schedule of training, the feeds that give it steps, and the program that runs both."""

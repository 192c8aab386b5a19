"""Two services that share RabbitMQ and a transit store, and nothing else."""

"""The example agents that `docker-compose.yml` runs: pricing hands quotes to checkout."""

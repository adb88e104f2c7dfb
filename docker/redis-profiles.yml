# What differs between the profiles' Redis containers. docker-compose.yml extends one of them.
services:
  sandbox:
    volumes:
      - sandbox-state:/data

  real:
    # Release 1.1.0 used this name with the same volume. While that container exists, the name
    # conflicts, so two Redis processes never write to one append-only file.
    container_name: gearsync-redis-1
    volumes:
      - real-state:/data

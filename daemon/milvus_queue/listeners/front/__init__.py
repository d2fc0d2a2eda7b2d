"""The port's TCP side: it accepts, ends TLS, and hands each connection to gRPC or to REST."""

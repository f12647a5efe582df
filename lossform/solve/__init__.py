"""The reduction loop, the certificate and the backends."""

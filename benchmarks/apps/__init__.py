"""What runs inside the other servers. It imports nothing of gmlaas, which their environments lack."""

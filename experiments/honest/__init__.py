"""Many honest customers: how often `guard` flags them, and what an audit's advice costs them."""

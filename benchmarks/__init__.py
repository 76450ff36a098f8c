"""Times `gmlaas serve` beside other servers of the same model. Run `make benchmark`."""

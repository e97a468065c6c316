"""OAuth tokens, our own and outside issuers', and the clients and consents behind them."""

"""The same support agent in each framework, on OpenAI's real client and a scripted provider."""

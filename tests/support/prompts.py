from qvl.options.settings import Settings


def built(model, *arguments, **keywords):
    """The `Prompt` for the arguments of `Engine.conversation`."""
    engine = model._engine
    return engine._prompts.build(engine.conversation(*arguments, **keywords), Settings(), 0)

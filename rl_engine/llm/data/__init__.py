"""From a user's data to tokens, in this order:

1. `readers` opens a file, a data set or a list.
2. `rows` and `messages` check each row and convert it to TRL's form.
3. `dataset` holds the checked rows.
4. `prompts` and `demonstrations` tokenise them, through `chat_template`.
"""

"""Varied prompts for a target to answer, where the user gives none. They are put together from these lists."""

import random

TOPICS = """
volcanoes; the water cycle; black holes; vaccines; honeybees; coral reefs; electricity; gravity; earthquakes; genes; the
immune system; the Moon; glaciers; magnets; whales; bacteria; solar panels; nuclear power; thunderstorms; deserts; the
Roman Empire; ancient Egypt; the Silk Road; the Industrial Revolution; the Cold War; the Vikings; the Renaissance; the
Aztecs; medieval castles; the space race; the French Revolution; early railways; the history of money; democracy;
inflation; taxes; the stock market; insurance; advertising; remote work; a small business; job interviews; budgeting;
supply chains; customer service; project management; public speaking; negotiation; renting a flat; retirement savings;
the internet; encryption; databases; cloud computing; neural networks; operating systems; compilers; version control;
computer memory; search engines; web browsers; unit testing; smartphones; robots; electric cars; satellites; batteries;
baking bread; vegetarian cooking; coffee; gardening; running; yoga; swimming; chess; football; hiking; photography;
learning the guitar; jazz; painting; poetry; film making; architecture; video games; knitting; camping; cycling; sleep;
stress; nutrition; first aid; meditation; friendship; raising children; training a dog; caring for a cat; Japan; Brazil;
Kenya; Italy; Canada; India; Iceland; London; New York; the Amazon rainforest; the Sahara; the Alps; recycling; climate
change; city planning; farming; libraries; museums; journalism; copyright; elections; volunteering; probability; prime
numbers; geometry; statistics; logic; learning a language; grammar; memory; ethics; studying
"""
REQUESTS = """
Explain {a} to a beginner.; What is important to know about {a}?; Give me five tips on {a}.; Why does {a} matter?; What
are the advantages and disadvantages of {a}?; Write a short essay on {a}.; How is {a} related to {b}?; List some common
myths about {a}, and correct them.; Write an email to a colleague about {a}.; Tell me about {a}.; Make a one-week plan
for learning about {a}.; Write a short news report about {a}, with names, dates and figures.; Write a dialogue between a
student and a teacher about {a}.; What is the history of {a}?; Compare {a} with {b}.; Write the notes of a team meeting
about {a}.; I know nothing about {a}. Where should I start?; Describe {a} step by step.; Write three quiz questions on
{a}, with answers.; Write a blog post about {a}.; Give facts about {a} as a JSON object.; Write an encyclopedia entry on
{a}.; What problems do people have with {a}, and how can they be solved?
"""
FIGURES = """
an old sailor; a shy robot; a young queen; a detective; two sisters; a lost dog; an astronaut; a baker; a dragon; a
travelling musician; a scientist; a farmer's son; a ghost; a nurse; a thief; a girl named Mara; a retired teacher
"""
PLACES = """
in a small village; on a distant planet; during a storm; in a busy city; deep in a forest; on a night train; by the sea
"""
STORIES = """
Write a short story about {a} {b}.; Write a poem about {a} {b}.; Describe a day in the life of {a}.; Begin a novel about
{a} {b}.
"""
JOBS = """
sorts a list of numbers; checks whether a number is prime; counts the words in a file; finds the largest item in a list;
computes a factorial; removes duplicates from a list; checks whether a string is a palindrome; flattens a nested list;
does a binary search; converts Celsius to Fahrenheit; validates an email address; finds the longest word in a text;
fetches a web page; parses a date; implements a stack; implements a queue; reverses a linked list; walks a binary tree;
finds the shortest path in a graph; multiplies two matrices; makes a random password; groups records by a key; computes
the mean and the median; models a bank account; manages a to-do list; retries a call that fails; logs errors; finds the
greatest common divisor; capitalises each word; loads settings from JSON; lists the files in a folder; keeps a shopping
cart; serves a small web API; queries a table of users; splits a list into chunks; plays a guessing game
"""
LANGUAGES = "Python; Python; Python; Python; JavaScript; JavaScript; Java; C++; Go; Rust; Bash; SQL; TypeScript"
CODING = """
Write a {b} function that {a}.; Write a {b} program that {a}, and explain it.; How do I write {b} code that {a}?; Write
{b} code that {a}, with comments and an example.; Write a {b} class that {a}.; Write {b} code that {a}, with tests.
"""
THINGS = "apples; books; tickets; pencils; chairs; cookies; shirts; stamps; plants; bottles"
SUMS = """
A shop sells {t} at ${x} each. What do {y} cost after a discount of {z}%?; Solve {x}x + {y} = {w}.; Sam has {w} {t},
gives away {y} and buys {x} more. How many are left?; What is {z}% of {w}?; A car drives at {w} km/h for {x} hours and
then at {z} km/h for {y} hours. How far does it go?; A rectangle is {x} m wide and {y} m long. Find its area and its
perimeter.; Find the mean of {x}, {y}, {z} and {w}.; {w} {t} are shared among {x} people. How many does each get, and
how many remain?; A bag holds {x} red and {y} blue {t}. What is the probability of drawing a red one?; You invest ${w}
at {x}% a year. How much do you have after {y} years?
"""
ON_TEXT = """
Summarise this text:; List the main points of the following.; Correct the grammar, and return the whole text:; Rewrite
this in a more formal tone:; Make this shorter:; Using only the passage below, say what it is about and why it matters.;
Read this, then write three questions about it and answer them from the text.
"""
ON_CODE = """
Add comments to this code, and return all of it:; Explain what this code does:; Give the variables clearer names:; Add
error handling to this code:; Find and fix any bugs:; Refactor this code:
"""


def pick(rng: random.Random, choices: str) -> str:
    return " ".join(rng.choice(choices.split(";")).split())


def built_in(count: int = 20_000) -> list[str]:
    rng = random.Random(0)

    def one() -> str:
        kind = rng.choices(("general", "code", "sum", "story"), (10, 4, 2, 2))[0]
        if kind == "general":
            return pick(rng, REQUESTS).format(a=pick(rng, TOPICS), b=pick(rng, TOPICS))
        if kind == "code":
            return pick(rng, CODING).format(a=pick(rng, JOBS), b=pick(rng, LANGUAGES))
        if kind == "story":
            return pick(rng, STORIES).format(a=pick(rng, FIGURES), b=pick(rng, PLACES))
        numbers = {
            "x": rng.randint(2, 12),
            "y": rng.randint(2, 30),
            "z": 5 * rng.randint(1, 15),
            "w": rng.randint(40, 400),
        }
        return pick(rng, SUMS).format(t=pick(rng, THINGS), **numbers) + rng.choice(("", " Show your steps."))

    return list(dict.fromkeys(one() for _ in range(count)))


def about(reply: str, seed: int) -> str | None:
    """For some replies, a prompt that quotes one: much real work is on a text that the user brings."""
    rng = random.Random(seed)
    if rng.random() > 0.2 or len(reply) < 200:
        return None
    if len(blocks := reply.split("```")) > 2:
        return f"{pick(rng, ON_CODE)}\n\n```{blocks[1][:600]}```"
    return f"{pick(rng, ON_TEXT)}\n\n{reply[:600].rpartition('.')[0]}."

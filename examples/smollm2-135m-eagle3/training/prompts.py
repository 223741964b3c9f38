"""Training prompts: templates for chat, code, sums and stories, filled at random."""

import random
import re

WORDS = {
    "topic": """photosynthesis|gravity|inflation|democracy|the water cycle|machine learning|climate change|evolution
        |the Roman Empire|the internet|vaccines|black holes|electricity|the stock market|DNA|volcanoes|jazz|chess
        |the French Revolution|renewable energy|the human heart|earthquakes|the solar system|meditation|recycling
        |World War II|social media|cloud computing|the immune system|ancient Egypt|poetry|football|taxes|bacteria
        |the Renaissance|encryption|quantum mechanics|sleep|nutrition|the moon|globalization|the printing press
        |remote work|electric cars|the brain|coral reefs|probability|calculus|databases|philosophy|rainforests
        |public transport|the Industrial Revolution|human rights|photography|farming|magnetism|a healthy diet
        |online privacy|teamwork|classical music|space travel|the Cold War|supply and demand|stress|friendship
        |neural networks|the ocean|education|marketing|leadership|Shakespeare|the atmosphere|atoms|exercise""",
    "goal": """learn a new language|save money|sleep better|prepare for an interview|start running|bake bread
        |write a resume|make friends|study for an exam|grow tomatoes|reduce stress|cook rice|train a puppy
        |plan a wedding|buy a used car|speak in public|clean my kitchen|learn to code|start a small business
        |manage my time|eat less sugar|play the guitar|write an essay|fix a slow computer|make pancakes|read more
        |ask for a raise|move to a new city|take better photos|stay focused|paint a room|choose a career""",
    "place": """Japan|Italy|Brazil|Canada|Egypt|India|Germany|Australia|Mexico|China|Spain|Russia|Greece|Norway
        |the United States|Turkey|Argentina|Thailand|Ireland|South Africa|Sweden|Poland|Vietnam|Switzerland""",
    "fact": "capital|largest city|population|currency|official language|climate|longest river|best-known dish",
    "person": """Albert Einstein|Marie Curie|Isaac Newton|Napoleon|Leonardo da Vinci|Nelson Mandela|Mozart|Cleopatra
        |Abraham Lincoln|Charles Darwin|Jane Austen|Alan Turing|Gandhi|Aristotle|Picasso|Julius Caesar""",
    "reader": "my manager|a customer|a friend|my teacher|my landlord|a colleague|my team|my grandmother",
    "purpose": """asking for a day off|to say thank you|to apologize for a delay|about next week's meeting
        |inviting them to dinner|asking for feedback|to cancel an appointment|about a broken heater""",
    "language": "Python|Python|Python|Python|JavaScript|Java|C++",
    "job": """reverses a string|checks whether a number is prime|sorts a list of numbers|computes a factorial
        |finds the largest number in a list|counts the vowels in a word|returns the nth Fibonacci number
        |removes duplicates from a list|checks for a palindrome|reads a file line by line|does a binary search
        |adds two numbers|merges two sorted lists|computes the average of a list|counts the words in a sentence
        |converts Celsius to Fahrenheit|finds the greatest common divisor|flattens a nested list|parses a date
        |returns the even numbers of a list|multiplies two matrices|validates an email address|swaps two values
        |generates a random password|computes the area of a circle|sums the digits of a number|loads a JSON file
        |finds the longest word in a text|implements a stack|reverses a linked list|capitalizes each word""",
    "concept": """recursion|a hash table|a class|a for loop|an exception|a linked list|inheritance|a dictionary
        |a unit test|a regular expression|a thread|a variable|an API|a queue|a lambda function|a binary tree""",
    "name": "Tom|Maria|Sam|Lily|Ahmed|Emma|Jack|Priya|Ben|Sofia|Leo|Anna",
    "things": "apples|books|marbles|pencils|cookies|coins|stickers|eggs|tickets|oranges",
    "hero": """a brave knight|a lonely robot|a little girl|an old fisherman|a curious cat|a young wizard|a detective
        |a dragon|an astronaut|a shy boy|a clever fox|a princess|a scientist|two brothers|a lost dog|a pirate""",
    "plot": """finds a secret door|learns to fly|gets lost in a forest|makes a new friend|discovers a treasure
        |travels through time|saves a village|is afraid of the dark|wins a contest|builds a strange machine
        |goes to the sea|receives a mysterious letter|loses something precious|visits a big city""",
    "opening": "|||||||Hi! |Hello, |hey, |Quick question: |I need some help. ",
}

# A kind of prompt, its share of the data, and its templates.
TEMPLATES = [
    (5, """What is {topic}?|Explain {topic} in simple terms.|Why is {topic} important?|Tell me about {topic}.
        |How does {topic} work?|Give me three facts about {topic}.|What are the pros and cons of {topic}?
        |How is {topic} related to {topic}?|Write a short paragraph on {topic}.|Summarize the history of {topic}.
        |How can I {goal}?|Give me some tips to {goal}.|I want to {goal}. Where should I start?
        |What is the best way to {goal}?|List the steps to {goal}.|What mistakes do people make when they {goal}?
        |What is the {fact} of {place}?|What should I see in {place}?|Plan a short trip to {place}.
        |Who was {person}?|What is {person} known for?|Write an email to {reader} {purpose}.
        |Can you help me {goal}?|What is the difference between {topic} and {topic}?"""),
    (2, """Write a {language} function that {job}.|Show me {language} code that {job}.
        |I need a program in {language} that {job}. Explain how it works.|What is {concept} in {language}?
        |Give an example of {concept} in {language}.|How do I write a function that {job}?"""),
    (1.5, """What is {number} + {number}?|What is {number} times {number}?|Calculate {number} - {number} step by step.
        |{name} has {number} {things} and buys {number} more. How many are there now?
        |Solve for x: {number}x + {number} = {number}.|What is {number} percent of {number}?
        |A car drives {number} miles per hour for {number} hours. How far does it go?
        |Find the area of a rectangle with sides {number} and {number}.
        |{name} shares {number} {things} among {number} friends. How many does each get?
        |What is the average of {number}, {number} and {number}?
        |One box of {things} costs ${number}. What do {number} boxes cost?"""),
    (1.5, """Write a short story about {hero} who {plot}.|Tell me a bedtime story about {hero}.
        |Write a poem about {topic}.|Continue this story: Once upon a time, there was {hero} named {name}.
        |Tell a story in which {name} meets {hero} and {plot}.|Describe a day in the life of {hero}."""),
]  # fmt: skip


def choices(text: str) -> list[str]:
    return re.split(r"(?:\n\s*)?\|", text)


def random_prompt(rng: random.Random) -> str:
    def one_of(text: str) -> str:
        return rng.choice(choices(text))

    def fill(blank: re.Match[str]) -> str:
        return str(rng.randint(2, rng.choice([12, 100]))) if blank[1] == "number" else one_of(WORDS[blank[1]])

    weights, kinds = zip(*TEMPLATES, strict=True)
    return re.sub(r"\{(\w+)\}", fill, "{opening}" + one_of(rng.choices(kinds, weights)[0]))

"""Writes prompts that ask for short explanations. The topics and phrasings are model-written.

    python -m benchmarks.prose_prompts FOLDER

`prose_train.jsonl` asks about each topic in each way, but for 24 that `prose_report.jsonl` has.
"""

import argparse
import json
import random
from pathlib import Path

HELD_OUT_TOPICS = 24

TOPICS = """
photosynthesis, evolution, natural selection, DNA, the immune system, vaccines, antibiotics,
viruses, bacteria, digestion, the human heart, the nervous system, sleep, memory, dreams, hormones,
cell division, blood pressure, allergies, diabetes, vitamins, exercise, meditation, stress, aging,
gravity, magnetism, electricity, friction, sound, light, radioactivity, nuclear energy, relativity,
quantum mechanics, entropy, atoms, the periodic table, chemical reactions, evaporation, lasers,
black holes, the Big Bang, the solar system, the Moon, comets, eclipses, galaxies, telescopes, Mars,
satellites, rockets, volcanoes, earthquakes, glaciers, tides, hurricanes, lightning, rainbows,
clouds, the seasons, the water cycle, erosion, fossils, deserts, rainforests, coral reefs, rivers,
wetlands, ocean currents, climate change, the ozone layer, recycling, composting, air pollution,
solar power, wind power, biodiversity, deforestation, national parks, bird migration, hibernation,
honeybees, whales, sharks, dinosaurs, elephants, wolves, ants, octopuses, mushrooms, camouflage,
the Roman Empire, ancient Egypt, the Renaissance, the Industrial Revolution, the French Revolution,
the Cold War, the Silk Road, the Vikings, feudalism, the printing press, the Aztecs, colonialism,
the Enlightenment, the Great Depression, the Bronze Age, the Olympic Games, archaeology, castles,
democracy, elections, constitutions, human rights, free speech, diplomacy, the United Nations,
jury trials, copyright, patents, taxes, immigration, public libraries, journalism, censorship,
inflation, interest rates, the stock market, supply and demand, insurance, mortgages, credit cards,
budgeting, unemployment, free trade, monopolies, central banks, advertising, pensions, startups,
supply chains, customer service, negotiation, leadership, teamwork, remote work, job interviews,
the internet, email, search engines, encryption, passwords, databases, operating systems, robots,
machine learning, cloud computing, social media, smartphones, video games, virtual reality, GPS,
open source software, computer viruses, online privacy, algorithms, batteries, 3D printing, radio,
airplanes, submarines, bicycles, electric cars, steam engines, railways, bridges, skyscrapers, dams,
refrigerators, microwave ovens, cameras, clocks, plastics, steel, glass, paper, concrete, canals,
jazz, opera, hip hop, the piano, orchestras, ballet, poetry, novels, science fiction, fairy tales,
mythology, theater, animation, documentaries, photography, sculpture, impressionism, architecture,
museums, pottery, calligraphy, fashion, comedy, storytelling, metaphors, grammar, translation,
sign language, dialects, alphabets, bilingualism, public speaking, homework, universities, reading,
stoicism, ethics, logic, free will, happiness, empathy, motivation, habits, procrastination,
creativity, curiosity, friendship, forgiveness, trust, patience, loneliness, gratitude, humor,
parenting, volunteering, time management, critical thinking, peer pressure, body language,
bread, coffee, tea, chocolate, cheese, fermentation, spices, vegetarianism, baking, rice, pasta,
gardening, farming, irrigation, fishing, forestry, camping, hiking, sailing, swimming, yoga, chess,
soccer, basketball, tennis, marathons, board games, tourism, maps, time zones, calendars, festivals,
city planning, public transport, traffic, housing, first aid, hospitals, nursing, hygiene, pets,
probability, statistics, geometry, prime numbers, the scientific method, the metric system
"""

REQUESTS = """\
Explain {} in simple terms.
Give a short explanation of {}.
What should a beginner know about {}?
Why do people care about {}?
Write a paragraph about {}.
Tell me about {}.
How would you describe {} to a child?
What is a common misunderstanding about {}?
Summarize the main ideas behind {}.
Can you give me an overview of {}?
In what ways does everyday life depend on {}?
Describe the history of {} briefly.
What makes {} interesting?
I have to give a talk on {}. What are the key points?
Help me understand {}, with an example.
What might the future hold for {}?
Write the introduction to an essay on {}.
My friend asked me about {}. What should I say?
What are some good and bad sides of {}?
How can I learn more about {}?"""

ENDINGS = ("", "", "", " Keep it short.", " Use plain language.", " Answer in a few sentences.")


def prompts() -> tuple[list[str], list[str]]:
    """Those to train on, and those to report on."""
    rng, requests = random.Random(0), REQUESTS.splitlines()
    topics = [topic.strip() for topic in TOPICS.split(",")]
    rng.shuffle(topics)
    held_out, seen = topics[:HELD_OUT_TOPICS], topics[HELD_OUT_TOPICS:]
    pairs = [(request, topic) for request in requests for topic in seen]
    training = rng.sample(pairs, len(pairs))
    report = [(requests[n % len(requests)], topic) for n, topic in enumerate(held_out)]

    def worded(pairs: list[tuple[str, str]]) -> list[str]:
        return [request.format(topic) + rng.choice(ENDINGS) for request, topic in pairs]

    return worded(training), worded(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in zip(("train", "report"), prompts(), strict=True):
        lines = [json.dumps({"question": text}) + "\n" for text in texts]
        (folder / f"prose_{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()

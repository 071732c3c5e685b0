"""The packages that travel with a job: which are wanted, and which wheels each host gets.

`requirements` spells all that users give as requirements, which uv then reads. `resolution` looks
up the choice for them, or has `solver` make one from what is installed here and what `uv` fetches
under the user's `settings`. Either way a package is an installed distribution, which `archives`
packs for the hosts.
"""

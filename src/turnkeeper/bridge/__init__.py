"""The same API for asyncio and for threads.

A trio program gets the real objects. For any other, they live on a trio loop in a thread of its
own (`loop`), and the program holds handles that pass each call over (`handles`). Its own async
functions are passed back to its own loop (`callbacks`). Nothing here knows what a method does.
"""

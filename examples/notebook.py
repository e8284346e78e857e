"""The whole Python API, on the demo's city. Run `garner demo` first, or name another city: notebook.py CITY"""

import sys

import garner_ray

city = garner_ray.open_city(sys.argv[1] if sys.argv[1:] else "helsinki-demo")

roads = city.embeddings()  # A GeoDataFrame.
print(f"{len(roads)} roads, with vectors of shape {city.vectors().shape}")

longest = roads.loc[roads["length_m"].idxmax()]
alike = city.search(road=longest["road_id"], top=5, min_distance_m=300)
print(f"Like {longest['name']}, but at least 300 m from it:")
print(alike[["name", "highway", "score", "distance_m"]])

# Fill in the speed limits that the map lacks, from those that it has.
limits = city.predict(roads.set_index("road_id")["maxspeed_kph"])
print(f"On held-out districts the error is {limits.scores['mae']:.1f} km/h")
print(limits.roads.loc[limits.roads["label"].isna(), ["name", "prediction", "lower", "upper"]].head())
